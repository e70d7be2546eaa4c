"""Templates in service: enrolment, calibration, decisions and identification."""
