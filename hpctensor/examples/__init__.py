"""Programs to run and to read: ``python -m hpctensor.examples.NAME``. Each checks its own result."""
