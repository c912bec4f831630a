//! Where cooperative matrices are worth using. Some drivers offer them on GPUs that lack matrix units, or have slow ones.

use ash::vk::{DriverId, PhysicalDeviceType};

const INTEL: u32 = 0x8086;
const QUALCOMM: u32 = 0x5143;

/// What tells the generations of a vendor's GPUs apart.
#[derive(Clone, Copy, Default)]
pub struct Identity {
    pub vendor: u32,
    pub driver: DriverId,
    pub kind: PhysicalDeviceType,
    pub min_subgroup: u32,
    /// Whether dot products of signed with unsigned bytes are accelerated. RDNA3 brought AMD that and matrix units.
    pub has_mixed_dot: bool,
    /// `VK_EXT_shader_float8`, which AMD has from RDNA4 on.
    pub has_float8: bool,
    /// `VK_QCOM_cooperative_matrix_conversion`, which only an Adreno with matrix units has.
    pub has_matrix_conversion: bool,
}

impl Identity {
    pub fn gains_from_coopmat(self) -> bool {
        if matches!(self.driver, DriverId::AMD_PROPRIETARY | DriverId::AMD_OPEN_SOURCE) {
            return self.min_subgroup == 32 && (self.has_mixed_dot || self.has_float8);
        }
        match self.vendor {
            // Subgroups start at 16 from Xe2 on. Of the earlier GPUs, Arc A is slower with them.
            INTEL => {
                let is_integrated = self.kind == PhysicalDeviceType::INTEGRATED_GPU;
                self.min_subgroup >= 16 || (is_integrated && self.driver == DriverId::INTEL_PROPRIETARY_WINDOWS)
            }
            QUALCOMM => self.has_matrix_conversion,
            _ => self.kind != PhysicalDeviceType::CPU,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gpus_with_fast_matrix_units_use_them() {
        let card = |vendor, driver, min_subgroup| Identity {
            vendor,
            driver,
            min_subgroup,
            kind: PhysicalDeviceType::DISCRETE_GPU,
            ..Identity::default()
        };
        let amdvlk = card(0x1002, DriverId::AMD_OPEN_SOURCE, 32);
        let arc_a = card(INTEL, DriverId::INTEL_PROPRIETARY_WINDOWS, 8);
        let cases = [
            ("GCN on Windows", card(0x1002, DriverId::AMD_PROPRIETARY, 64), false),
            ("RDNA2 on AMDVLK", amdvlk, false),
            ("RDNA3 on AMDVLK", Identity { has_mixed_dot: true, ..amdvlk }, true),
            ("RADV", card(0x1002, DriverId::MESA_RADV, 32), true),
            ("Arc A", arc_a, false),
            ("Arrow Lake on Windows", Identity { kind: PhysicalDeviceType::INTEGRATED_GPU, ..arc_a }, true),
            ("Arc B", card(INTEL, DriverId::INTEL_OPEN_SOURCE_MESA, 16), true),
            ("an older Adreno", card(QUALCOMM, DriverId::QUALCOMM_PROPRIETARY, 64), false),
            ("NVIDIA", card(0x10de, DriverId::NVIDIA_PROPRIETARY, 32), true),
            ("lavapipe", Identity { kind: PhysicalDeviceType::CPU, ..Identity::default() }, false),
        ];
        for (name, identity, gains) in cases {
            assert_eq!(identity.gains_from_coopmat(), gains, "{name}");
        }
    }
}
