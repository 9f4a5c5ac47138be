"""Read before any test imports a peer."""

import os

# ONNX Runtime and NNCF would each report their use over the network.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
