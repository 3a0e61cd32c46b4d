"""``python -m pyrojlcm``."""

from pyrojlcm.cli import main

main()
