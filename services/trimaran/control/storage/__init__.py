"""What control keeps on disk. Users have these files, so their field names must not change."""
