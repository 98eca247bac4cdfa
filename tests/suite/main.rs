//! Every test drives the release binary, or loads the real probes.

mod capture;
mod command_line;
mod evidence;
mod guides;
mod investigate;
mod loss;
mod options;
mod overload;
mod scheduling;
mod seal;
mod ship;
mod verify;
