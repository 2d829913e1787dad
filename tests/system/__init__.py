"""Tests that need real container engines, Kubernetes or Helm, and a fault-injection test (the drill)."""
