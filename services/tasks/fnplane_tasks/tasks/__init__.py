"""The user-facing API for launching, inspecting, cancelling and deleting tasks."""
