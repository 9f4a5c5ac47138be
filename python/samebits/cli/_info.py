import samebits
from samebits import _core
from samebits._base.errors import Error
from samebits.cli._options import Json
from samebits.cli._output import print_json, say


def info(as_json: Json = False) -> None:
    """Show the CPU and its backends, and check that they agree."""
    backend = _core.default_backend()
    fingerprints = {name: _core.fingerprint(name) for name in _core.backends()}
    if as_json:
        machine = {"cpu": _core.cpu_name(), "threads": _core.num_threads(), "backend": backend}
        arithmetic = {
            "backends": list(fingerprints),
            "arithmetic_version": _core.ARITHMETIC_VERSION,
            "fingerprint": fingerprints[backend],
            "fingerprints": fingerprints,
        }
        print_json({"version": samebits.__version__, **machine, **arithmetic})
    else:
        say(f"samebits    {samebits.__version__}")
        say(f"cpu         {_core.cpu_name()}")
        say(f"threads     {_core.num_threads()}")
        say(f"arithmetic  version {_core.ARITHMETIC_VERSION}")
        for name, fingerprint in fingerprints.items():
            mark = "  (in use)" if name == backend else ""
            say(f"backend     {name:<11} fingerprint {fingerprint}{mark}")
    if len({(own, _core.later_fingerprint(name)) for name, own in fingerprints.items()}) > 1:
        raise Error("the backends' fingerprints differ, so this build does not give the same bits")
