"""Plans and runs rollouts. A rollout is one deploy, rollback or undeploy of a function.

A request plans the steps and stores them. A reconciler then takes them one at a time, and undoes them if the new
version fails, so a rollout ends whether or not anyone follows it.
"""
