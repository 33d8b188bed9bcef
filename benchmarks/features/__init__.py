"""The speed and memory of every public function and command, at two sizes."""
