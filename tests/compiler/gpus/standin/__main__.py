import shlex
import sys
from pathlib import Path

from tests.compiler.gpus.standin import install

for name, value in install(Path(sys.argv[1]).resolve()).items():
    print(f"export {name}={shlex.quote(value)}")
