#pragma once

/* Runs the steps that setup.h describes, and takes their text apart. A failure ends the process. */
void steps_run(char *steps);
