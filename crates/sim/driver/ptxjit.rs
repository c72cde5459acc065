//! The simulated `libnvidia-ptxjitcompiler.so.1`. A whole driver has one, and this one compiles nothing.
