"""The fault drill: a test that injects faults into every part of a control plane while it is under load.

The drill records every call, write and fault. It then checks that record against fnplane's reliability promises.
"""
