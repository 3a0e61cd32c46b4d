"""The lock that serializes this package's use of Pyro, whose handler stack and parameter store are process-wide."""

import threading

PYRO_LOCK = threading.RLock()
