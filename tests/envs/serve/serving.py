"""Serves an environment on loopback, in a thread."""

import threading
from contextlib import contextmanager

from envs import serve


@contextmanager
def served(env, **settings):
    """The server's URL."""
    ready = threading.Event()
    server = serve.make_server(env, on_ready=ready.set, **settings)
    with serve.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            assert ready.wait(60), "the server did not start"
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)
            env.close()
