//! `status` and `validate` know the attributes, classes and configs of one driver.

use model::DriverName;

pub const DRIVER: DriverName = DriverName::GPU;
pub const DRIVER_NAME: &str = DRIVER.0;
