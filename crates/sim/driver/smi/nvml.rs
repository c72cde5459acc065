//! Calls NVML through the dynamic loader.

use std::ffi::{CStr, c_char, c_int, c_void};

const RTLD_NOW: c_int = 2;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

pub type Result<T> = std::result::Result<T, String>;

pub struct Nvml(*mut c_void);

impl Nvml {
    pub fn start() -> Result<Self> {
        // SAFETY: the name is a C string.
        let nvml = Self(unsafe { dlopen(c"libnvidia-ml.so.1".as_ptr(), RTLD_NOW) });
        if nvml.0.is_null() {
            return Err("cannot find libnvidia-ml.so.1".into());
        }
        nvml.call(c"nvmlInit_v2", [0; 3]).map(|()| nvml)
    }

    /// Every function used here takes up to three words, all of which travel in registers.
    pub fn call(&self, name: &CStr, [a, b, c]: [usize; 3]) -> Result<()> {
        pub type Function = Option<extern "C" fn(usize, usize, usize) -> u32>;
        // SAFETY: the library is open, and a null symbol becomes `None`.
        let function = unsafe { std::mem::transmute::<*mut c_void, Function>(dlsym(self.0, name.as_ptr())) };
        match function.ok_or(format!("NVML lacks {name:?}"))?(a, b, c) {
            0 => Ok(()),
            code => Err(format!("{name:?} failed with NVML error {code}")),
        }
    }

    /// Calls a function that writes a `T` through the argument that `arguments` puts its address in.
    pub fn get<T>(
        &self,
        name: &CStr,
        mut value: T,
        arguments: impl FnOnce(usize) -> [usize; 3],
    ) -> Result<T> {
        self.call(name, arguments((&raw mut value).expose_provenance())).map(|()| value)
    }

    pub fn text(&self, name: &CStr, device: usize) -> Result<String> {
        self.get(name, [0; 96], |buffer| [device, buffer, 96]).map(|bytes| until_nul(&bytes))
    }

    pub fn gpus(&self) -> Result<Vec<usize>> {
        let count = self.get(c"nvmlDeviceGetCount_v2", 0u32, |count| [count, 0, 0])? as usize;
        (0..count).map(|index| self.get(c"nvmlDeviceGetHandleByIndex_v2", 0, |gpu| [index, gpu, 0])).collect()
    }

    pub fn field(&self, field: &str, gpu: usize) -> Result<String> {
        let of_gpu = |answer| [gpu, answer, 0];
        Ok(match field {
            "index" => self.get(c"nvmlDeviceGetIndex", 0u32, of_gpu)?.to_string(),
            "name" => self.text(c"nvmlDeviceGetName", gpu)?,
            "uuid" => self.text(c"nvmlDeviceGetUUID", gpu)?,
            "memory.total" => (self.get(c"nvmlDeviceGetMemoryInfo", [0u64; 3], of_gpu)?[0] >> 20).to_string(),
            "pci.bus_id" => until_nul(
                &self.get(c"nvmlDeviceGetPciInfo_v3", [0u32; 17], of_gpu)?.map(u32::to_ne_bytes).concat()
                    [36..],
            ),
            "driver_version" => {
                until_nul(&self.get(c"nvmlSystemGetDriverVersion", [0; 80], |text| [text, 80, 0])?)
            }
            "compute_cap" => {
                let both =
                    self.get(c"nvmlDeviceGetCudaComputeCapability", [0u32; 2], |at| [gpu, at, at + 4])?;
                format!("{}.{}", both[0], both[1])
            }
            "compute_mode" => {
                let mode = self.get(c"nvmlDeviceGetComputeMode", 0u32, of_gpu)? as usize;
                let names = ["Default", "Exclusive_Thread", "Prohibited", "Exclusive_Process"];
                names.get(mode).unwrap_or(&"[N/A]").to_string()
            }
            "mig.mode.current" => {
                match self.get(c"nvmlDeviceGetMigMode", [0u32; 2], |at| [gpu, at, at + 4]) {
                    Ok([0, _]) => "Disabled".into(),
                    Ok(_) => "Enabled".into(),
                    Err(_) => "[N/A]".into(),
                }
            }
            _ => return Err(format!("the simulator has no field {field:?}")),
        })
    }

    pub fn listing(&self, gpu: usize) -> Result<String> {
        let [index, name, uuid] = ["index", "name", "uuid"].map(|field| self.field(field, gpu));
        let mut text = format!("GPU {}: {} (UUID: {})", index?, name?, uuid?);
        let partition =
            |index| self.get(c"nvmlDeviceGetMigDeviceHandleByIndex", 0, |found| [gpu, index, found]).ok();
        for (index, partition) in (0..).map_while(partition).enumerate() {
            let name = self.field("name", partition).unwrap_or_default();
            let profile = name.split_once(" MIG ").map_or("[N/A]", |(_, profile)| profile);
            text +=
                &format!("\n  MIG {profile:11} Device {index:2}: (UUID: {})", self.field("uuid", partition)?);
        }
        Ok(text)
    }
}

fn until_nul(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into()
}
