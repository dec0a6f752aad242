"""What a script calls: `Runtime`, and the parts that do its work."""
