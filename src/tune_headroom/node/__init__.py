"""What runs on each node: the agent, its guard, and the gate that trials wait at."""
