"""Measurements that compare no two sides. study.py runs each, and benchmark_speed.py runs `commands`."""
