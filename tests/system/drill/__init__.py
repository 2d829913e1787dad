"""The fault drill. It injects faults into every part of a control plane under load, records a history, and checks the
reliability promises against that history.
"""
