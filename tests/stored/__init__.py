"""What each release stored still opens, and still means the same.

A zip here is never made again; a new format adds one.
"""
