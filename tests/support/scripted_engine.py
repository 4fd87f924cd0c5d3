"""A GTP engine that accepts every command, and answers `genmove` as its argument says. It ends lines with CRLF."""

import sys
import time

print("A banner")
for line in sys.stdin:
    command, reply = line.split()[0], "= "
    if command == "list_games":
        reply = "? unknown command"
    elif command == "genmove":
        reply = f"= {sys.argv[1]}"
        if sys.argv[1] == "die":
            sys.exit("out of memory")
        if sys.argv[1] == "stall":
            time.sleep(600)
        if sys.argv[1] == "refuse":
            reply = "? no network"
    print(reply, end="\r\n\r\n", flush=True)
