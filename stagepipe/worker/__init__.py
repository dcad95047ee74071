"""A worker process: it loads one pool's stages and runs the jobs that it is given."""
