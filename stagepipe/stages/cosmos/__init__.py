"""This package serves Cosmos 3 as a policy, which turns a picture and a task into a robot's next actions."""
