"""The `reval` service: it validates and renders Helm charts, and stores nothing."""
