//! NVIDIA's compiler. cudarc would load only the version that it was built for, and the choice depends on the device.

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::ptr;

use libloading::Library;

/// If the compiler could fuse a product with a sum, fusing two operators would change their bits.
pub const OPTIONS: [&str; 3] = ["--std=c++17", "--device-as-default-execution-space", "--fmad=false"];

type Program = *mut c_void;
type Failure = Box<dyn std::error::Error>;

/// Calls a function of the library, with the types that `nvrtc.h` gives it.
macro_rules! call {
    ($library:expr, $name:expr $(, $argument:expr => $ty:ty)*) => {
        // SAFETY: the types are the function's, and each pointer is valid for what the function does with it.
        unsafe { $library.get::<unsafe extern "C" fn($($ty),*) -> c_int>($name).map(|function| function($($argument),*)) }
            .map_err(Failure::from)
            .and_then(|code| if code == 0 { Ok(()) } else { Err(format!("{} gave error {code}", $name).into()) })
    };
}

pub struct Nvrtc {
    library: Library,
    pub version: [c_int; 2],
    /// The compute capabilities that it compiles for, such as 86.
    architectures: Vec<c_int>,
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Machine code for a compute capability.
    Real(c_int),
    /// PTX, which the driver translates for a device that is newer than the compiler.
    Virtual(c_int),
}

impl Nvrtc {
    pub fn load(path: &OsStr) -> Result<Self, Failure> {
        // SAFETY: the system's NVRTC, or the one that the user names, is trusted.
        let library = unsafe { Library::new(path) }?;
        let mut major = 0;
        let mut minor = 0;
        let mut count = 0;
        call!(library, "nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int)?;
        call!(library, "nvrtcGetNumSupportedArchs", &mut count => *mut c_int)?;
        let mut architectures = vec![0; count.try_into()?];
        call!(library, "nvrtcGetSupportedArchs", architectures.as_mut_ptr() => *mut c_int)?;
        Ok(Self { library, version: [major, minor], architectures })
    }

    /// `None` if the device is too old for this version.
    pub fn target(&self, capability: c_int) -> Option<Target> {
        let nearest = self.architectures.iter().copied().filter(|&known| known <= capability).max()?;
        // Machine code runs on later devices of the same major version.
        Some(if nearest / 10 == capability / 10 { Target::Real(nearest) } else { Target::Virtual(nearest) })
    }

    /// The image for `cuModuleLoadData`, and the compiler's remarks.
    pub fn compile(&self, text: &str, target: Target, options: &[&str]) -> Result<(Vec<u8>, String), Failure> {
        let (architecture, kind) = match target {
            Target::Real(number) => (format!("--gpu-architecture=sm_{number}"), "CUBIN"),
            Target::Virtual(number) => (format!("--gpu-architecture=compute_{number}"), "PTX"),
        };
        let options = [architecture.as_str()].into_iter().chain(OPTIONS).chain(options.iter().copied());
        let options = options.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let text = CString::new(text)?;
        let mut program = ptr::null_mut();

        call!(self.library, "nvrtcCreateProgram", &mut program => *mut Program, text.as_ptr() => *const c_char,
            c"kernel.cu".as_ptr() => *const c_char, 0 => c_int, ptr::null() => *const c_void, ptr::null() => *const c_void)?;
        let outcome = call!(self.library, "nvrtcCompileProgram", program => Program, options.len() as c_int => c_int,
            options.as_ptr() => *const *const c_char);
        let image = outcome.and_then(|()| self.read(program, kind));
        let log = self.read(program, "ProgramLog");
        call!(self.library, "nvrtcDestroyProgram", &mut program => *mut Program)?;

        let log = String::from_utf8_lossy(&log?).trim_end_matches(['\0', '\n']).to_owned();
        Ok((image.map_err(|cause| format!("{cause}\n{log}"))?, log))
    }

    fn read(&self, program: Program, what: &str) -> Result<Vec<u8>, Failure> {
        let mut size = 0;
        call!(self.library, format!("nvrtcGet{what}Size"), program => Program, &mut size => *mut usize)?;
        let mut bytes = vec![0; size];
        call!(self.library, format!("nvrtcGet{what}"), program => Program, bytes.as_mut_ptr() => *mut u8)?;
        Ok(bytes)
    }
}
