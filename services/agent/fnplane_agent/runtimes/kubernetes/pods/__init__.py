"""Creates and monitors instances that are single pods. Helm chart instances reuse some of this code."""
