//! The back ends and devices that a process knows.

use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ggml_abi::{CEnum, ggml_backend_dev_type};
use ggml_backend::{Device, Registration};

#[derive(Default)]
struct Known {
    registrations: Vec<Registration>,
    devices: Vec<Device>,
}

/// No lock is held while a back end is called, so back ends may use the registry themselves.
#[derive(Default)]
pub struct Registry(Mutex<Known>);

impl Registry {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a back end and its devices, unless they are known.
    pub fn register(&self, registration: Registration) {
        add_once(&mut self.known().registrations, registration);
        registration.devices().for_each(|device| self.register_device(device));
    }

    pub fn register_device(&self, device: Device) {
        add_once(&mut self.known().devices, device);
    }

    /// Forgets a back end and its devices. A plug-in's code stays loaded, since its threads may still run.
    pub fn unregister(&self, registration: Registration) {
        let mut known = self.known();
        known.registrations.retain(|&other| other != registration);
        known.devices.retain(|device| device.registration() != Some(registration));
    }

    pub fn registrations(&self) -> Vec<Registration> {
        self.known().registrations.clone()
    }

    pub fn devices(&self) -> Vec<Device> {
        self.known().devices.clone()
    }

    /// Case does not matter.
    pub fn registration_named(&self, name: &[u8]) -> Option<Registration> {
        self.registrations().into_iter().find(|registration| registration.name().to_bytes().eq_ignore_ascii_case(name))
    }

    /// Case does not matter.
    pub fn device_named(&self, name: &CStr) -> Option<Device> {
        self.devices().into_iter().find(|device| device.name().to_bytes().eq_ignore_ascii_case(name.to_bytes()))
    }

    pub fn first_device(&self, kind: CEnum<ggml_backend_dev_type>) -> Option<Device> {
        self.devices().into_iter().find(|device| device.kind() == kind)
    }

    /// A discrete GPU, else an integrated one, else the CPU.
    pub fn best_device(&self) -> Option<Device> {
        use ggml_backend_dev_type::{CPU, GPU, IGPU};
        [GPU, IGPU, CPU].into_iter().find_map(|kind| self.first_device(kind.into()))
    }
}

fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}
