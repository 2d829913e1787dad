"""The gateway, which puts all of the control plane's services behind one port."""
