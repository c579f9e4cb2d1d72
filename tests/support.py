import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

FAMILIES = ("llava", "llava-next", "instructblip", "smolvlm")
SYNONYMS = """\
person, man, woman, child, baby, adult, passenger
dog, puppy
bird
train
bus
car
tie, bow, bow tie
hot dog
knife
bowl
chair, seat
dining table, table
toilet
cake,  cheesecake
wine glass
skis, ski
"""
THINGS = ("dog", "car", "chair", "bowl")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def quick_on(*quick, among=FAMILIES):
    """Runs a test on every family, and counts all but these as slow."""
    return pytest.mark.parametrize("family", [name if name in quick else slow(name) for name in among])


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def pope_rows(images, things=THINGS):
    """The first and third things are there."""
    pairs = [(image, number, thing) for image in images for number, thing in enumerate(things)]
    return [
        {"question_id": n, "image": image, "text": f"Is there a {thing}?", "label": "no" if number % 2 else "yes"}
        for n, (image, number, thing) in enumerate(pairs, 1)
    ]


def write_mme(root, photos, tasks=("existence", "count", "position", "color")):
    """The tasks take the two layouts in turn, and reuse one another's file names."""
    for number, task in enumerate(tasks):
        images, texts = (
            root / task / name for name in (("images", "questions_answers_YN") if number % 2 else ("", ""))
        )
        for place in (images, texts):
            place.mkdir(parents=True, exist_ok=True)
        for stem in range(2):
            (images / f"{stem}.jpg").write_bytes(photos[(number + stem) % len(photos)].read_bytes())
            (texts / f"{stem}.txt").write_text(f"Is it {task}?\tYes\nIs it not {task}?\tNo\n")
    return root


def results(folder):
    """The files that a run leaves, but for those that tell how it got there."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {
        str(p.relative_to(folder)): p.read_bytes()
        for p in files
        if p.name not in ("journal.jsonl", ".lock", "run.json")
    }


@contextmanager
def serving(respond):
    """A server on loopback. `respond(path, headers, body)` gives the status, the body and more headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = respond(
                self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0))
            )
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
