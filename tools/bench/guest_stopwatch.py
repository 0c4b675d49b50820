"""Runs inside a guest. Stands between tcsd and /dev/tpm0, and times each command there.

Runs the shell command given, then prints each TPM command's ordinal and milliseconds as JSON.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time

TPM_PORT = 6545  # where `tcsd -e` looks for a TPM


def relay(listener: socket.socket, times: list[tuple[int, float]]) -> None:
    device = os.open("/dev/tpm0", os.O_RDWR)
    while True:
        with listener.accept()[0] as tcsd:
            while command := tcsd.recv(4096):
                start = time.perf_counter()
                os.write(device, command)
                reply = os.read(device, 4096)
                end = time.perf_counter()
                times.append((int.from_bytes(command[6:10]), (end - start) * 1000))
                tcsd.sendall(reply)


def main() -> None:
    times: list[tuple[int, float]] = []
    subprocess.run(["systemctl", "stop", "tcsd"], check=True)
    listener = socket.create_server(("127.0.0.1", TPM_PORT))
    threading.Thread(target=relay, args=(listener, times), daemon=True).start()
    subprocess.run(["tcsd", "-e"], check=True)
    subprocess.run(["sh", "-ec", sys.argv[1]], stdout=subprocess.DEVNULL, check=True)
    json.dump(times, sys.stdout)


if __name__ == "__main__":
    main()
