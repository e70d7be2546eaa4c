"""`doctor`: each back end, checked on this hardware."""

import torch

from earsweep.core.device import hardware, use_device
from earsweep.core.driver import find_driver, matching_extra
from earsweep.core.progress import Progress
from earsweep.core.version import versions
from earsweep.diagnostics.backends import check_backends
from earsweep.jobs.results import Diagnosis
from earsweep.settings.sweeping import DoctorSettings


def doctor(settings: DoctorSettings, progress: Progress) -> Diagnosis:
    """List the installed back ends, and check each one that can run here against a reference."""
    with use_device(settings.device) as device:
        driver = find_driver()
        extra = matching_extra(driver, torch.version.cuda)
        checks = list(check_backends(device, driver, extra or "gpu"))
    ok = all(check.ok is not False for check in checks)
    version, cuda = driver[:2] if driver else (None, None)
    return Diagnosis(ok, str(device), hardware(device), versions(), checks, version, cuda, extra)
