"""Models and rules of the public function and deployment API, shared by the `api` service and the CLI."""
