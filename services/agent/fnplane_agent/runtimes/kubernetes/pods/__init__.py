"""Creates and monitors the instances that are single pods, and holds the parts that charts reuse."""
