"""Cosmos 3 as a policy: a camera's picture and a task to a robot's next actions, and the video that it expects."""
