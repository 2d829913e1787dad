"""Tests that need real container engines, Kubernetes or Helm, and the fault drill."""
