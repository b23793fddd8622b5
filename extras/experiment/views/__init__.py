"""What can be made of a stored run. Nothing here trains, moves or rewrites one."""
