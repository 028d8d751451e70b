"""torchrun on loopback: `python -m bench._torchrun plain|tuned ARGUMENT...`."""

import gc
import importlib
import socket
import sys

from torch.distributed import TCPStore, run

_HOST = "127.0.0.1"
# What a rank imports at its start, and what PyTorch imports only when it loads a checkpoint.
_PRELOADED = ["bench._peer", "torch.utils.serialization"]


def main() -> None:
    mode, *arguments = sys.argv[1:]
    if mode == "tuned":
        for module in _PRELOADED:
            importlib.import_module(module)
        gc.freeze()  # Or each rank's first collection would copy most of the launcher's pages.
        arguments = ["--run-path", "--start-method=fork", *arguments]

    # torchrun's own store would listen on every interface. It shares one that is on its port.
    listener = socket.create_server((_HOST, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={_HOST}", f"--master-port={store.port}", *arguments])


if __name__ == "__main__":
    main()
