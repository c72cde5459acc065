//! The driver whose attributes, classes and configs `status` and `validate` know.

use api::cluster::DriverName;

pub const DRIVER: DriverName = DriverName::GPU;
pub const DRIVER_NAME: &str = DRIVER.0;
