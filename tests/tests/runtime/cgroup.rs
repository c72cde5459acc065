//! Device rules in the real kernel, judged by the error of a real `open`. No driver stands behind the
//! devices, so one that is permitted gives `ENXIO` and one that is denied gives `EPERM`.

mod fixture;
mod grant_hook;
mod model;
mod plugin;
mod rules;
