"""Models and validation rules of the public function and deployment API, shared by the `api` service and the command."""
