import os

# The Mojo compiler and its runtime would otherwise report to their makers.
os.environ.update(MODULAR_TELEMETRY_ENABLED="false", MODULAR_CRASH_REPORTING_ENABLED="false")
