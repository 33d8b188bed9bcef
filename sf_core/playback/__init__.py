"""Using a trained policy: acting, watching, recording and publishing."""
