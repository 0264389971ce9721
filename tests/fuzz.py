"""Fuzz the formula parser or ``load`` with atheris, which is not among the dev dependencies.

    python -m tests.fuzz {parser,bytes,fields} [libFuzzer options, such as -max_total_time=60]

``bytes`` mutates whole files. ``fields`` keeps the JSON valid, and so reaches the deeper checks.
"""

import json
import sys
import tempfile
from pathlib import Path


def main():
    import atheris

    with atheris.instrument_imports(include=["nas_surrogate"]):
        from tests import stored_files as stored

    documents = list(stored.SURROGATES.values())

    def parser(data):
        stored.check_text(data.decode(errors="replace"))

    def whole_file(data):
        path.write_bytes(data)
        stored.check_file(path)

    def fields(data):
        source = atheris.FuzzedDataProvider(data)
        document = source.PickValueInList(documents)
        for _ in range(source.ConsumeIntInRange(1, 3)):
            route = source.PickValueInList(list(stored.routes(document)))
            make = [
                lambda: source.PickValueInList(stored.AWKWARD_VALUES),
                lambda: source.ConsumeInt(1),
                lambda: source.ConsumeUnicode(12),
                source.ConsumeFloat,
            ]
            document = stored.replaced(document, route, source.PickValueInList(make)())
        whole_file(json.dumps(document).encode())

    targets = {
        "parser": (parser, ["-1.5e3*log(`a b`)^2/sqrt(abs(x)) + exp(square(y))**-.5"]),
        "bytes": (whole_file, map(json.dumps, documents)),
        "fields": (fields, []),
    }
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    target, seeds = targets[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        path, corpus = Path(folder, "fuzzed.json"), Path(folder, "corpus")
        corpus.mkdir()
        for index, seed in enumerate(seeds):
            (corpus / str(index)).write_text(seed)
        atheris.Setup([sys.argv[0], str(corpus), *sys.argv[2:]], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
