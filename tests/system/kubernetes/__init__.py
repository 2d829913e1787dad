"""Tests of the Kubernetes runtime, the operator and the charts on a real cluster. They need root."""
