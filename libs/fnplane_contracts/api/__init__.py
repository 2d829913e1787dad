"""Models and rules of the public function and deployment API, which the `api` service and the command share."""
