"""Trimaran beside Triton, mosec, MLServer and Ray Serve. Each `*_app` module runs in its rival's own environment."""
