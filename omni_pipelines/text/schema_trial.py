"""Compiles a JSON schema in a child process first, to see that it is safe to compile in this one.

llguidance's compiler recurses once for each reference that it follows and for each property of an object, and it copies
a definition wherever `allOf` uses it. A stack overflow or a failed allocation in it ends the process. Only the compiler
knows how deep and how large a schema is once its references are followed, so the child measures that by trying.
"""

import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import llguidance

_STACK_BYTES = 2**20  # less than a thread has that compiles it afterwards
_MEMORY_BYTES = 2**30
_CPU_SECONDS = 5
_WALL_SECONDS = 60  # the only bound on time where there are no resource limits
# Importing the extension module alone, without its package or `site`, makes the child start several times faster.
_PROGRAM = f"""
import sys, threading
if sys.platform == "linux":
    import resource
    for name, most in (("CORE", 0), ("AS", {_MEMORY_BYTES}), ("CPU", {_CPU_SECONDS})):
        kind = getattr(resource, "RLIMIT_" + name)
        inherited = [bound for bound in resource.getrlimit(kind) if bound != resource.RLIM_INFINITY]
        resource.setrlimit(kind, (min([most, *inherited]),) * 2)
sys.path.append(sys.argv[1])
from _lib import LLMatcher
grammar = sys.stdin.buffer.read().decode()
threading.stack_size({_STACK_BYTES})
threading.Thread(target=LLMatcher.validate_grammar, args=[grammar]).start()
"""
_PYTHON_ERROR = 1  # the exit code after an exception, as opposed to a crash


@lru_cache(maxsize=256)
def compiles_within_limits(grammar: str) -> bool:
    """True also for a grammar that the compiler refuses with an error of its own."""
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(Path(llguidance.__file__).parent)]
    try:
        child = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_WALL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    if child.returncode == _PYTHON_ERROR:
        raise RuntimeError(f"The process that checks a JSON schema did not run: {child.stderr.decode()}")
    return child.returncode == 0
