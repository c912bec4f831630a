//! The backends and devices that a process knows.
//!
//! The GPU backends are either the app's or Guanaco's, never a mix: both would offer the same card, and a card that the
//! user has hidden from one would come back through the other.

use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ggml_abi::{CEnum, ggml_backend_dev_type};
use ggml_backend::{Device, Registration, info};

use crate::plugins::is_gpu_backend;

#[derive(Default)]
struct Known {
    registrations: Vec<Registration>,
    devices: Vec<Device>,
    /// The GPU backends of Guanaco's that have been started, whether or not they are still registered.
    guanaco_gpus: Vec<Registration>,
    prefers_guanaco_gpus: bool,
}

/// No lock is held while a backend is called, so backends may use the registry themselves.
#[derive(Default)]
pub struct Registry(Mutex<Known>);

impl Registry {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a backend and its devices, unless they are known.
    pub fn register(&self, registration: Registration) {
        add_once(&mut self.known().registrations, registration);
        for device in registration.devices() {
            self.register_device(device);
        }
    }

    /// Makes Guanaco's GPU backends stay when the app brings one of its own.
    pub fn prefer_guanaco_gpus(&self) {
        self.known().prefers_guanaco_gpus = true;
    }

    /// Adds a backend that the app has brought. One for GPUs replaces Guanaco's, unless those are preferred.
    pub fn register_for_app(&self, registration: Registration) {
        if is_gpu_backend(registration) && !self.is_guanaco_gpu(registration) {
            if self.refuses_app_gpus() {
                info!(
                    "the app's {} backend is not used: Guanaco's is preferred",
                    registration.name().to_string_lossy()
                );
                return;
            }
            let replaced = self.known().guanaco_gpus.clone();
            for ours in replaced {
                self.unregister(ours);
            }
        }
        self.register(registration);
    }

    pub(crate) fn register_guanaco_gpu(&self, registration: Registration) {
        add_once(&mut self.known().guanaco_gpus, registration);
        self.register(registration);
    }

    pub(crate) fn is_guanaco_gpu(&self, registration: Registration) -> bool {
        self.known().guanaco_gpus.contains(&registration)
    }

    pub(crate) fn refuses_app_gpus(&self) -> bool {
        let known = self.known();
        known.prefers_guanaco_gpus && !known.guanaco_gpus.is_empty()
    }

    pub fn has_gpu_backend(&self) -> bool {
        self.registrations().into_iter().any(is_gpu_backend)
    }

    /// Programs expect backends and devices in order of preference, with RPC and the CPU at the end.
    pub(crate) fn move_cpu_last(&self) {
        for last in [b"RPC", b"CPU"].into_iter().filter_map(|name| self.registration_named(name)) {
            let mut known = self.known();
            known.registrations.sort_by_key(|&registration| registration == last);
            known.devices.sort_by_key(|device| device.registration() == Some(last));
        }
    }

    pub fn register_device(&self, device: Device) {
        add_once(&mut self.known().devices, device);
    }

    /// Forgets a backend and its devices. A plug-in's code stays loaded, since its threads may still run.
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
