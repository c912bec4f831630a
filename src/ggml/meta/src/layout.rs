//! Which device holds which part of a tensor.

use std::ops::Range;
use std::sync::Arc;

/// Stretches of an axis or of memory, each with its device and length. A device stores its own one after another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runs(Vec<(usize, usize)>);

/// Drops empty runs, and joins neighbours on one device.
impl FromIterator<(usize, usize)> for Runs {
    fn from_iter<I: IntoIterator<Item = (usize, usize)>>(runs: I) -> Self {
        let mut joined: Vec<(usize, usize)> = Vec::new();
        for (device, len) in runs.into_iter().filter(|&(_, len)| len > 0) {
            match joined.last_mut() {
                Some((last, so_far)) if *last == device => *so_far += len,
                _ => joined.push((device, len)),
            }
        }
        Self(joined)
    }
}

impl Runs {
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        self.0.iter().copied()
    }

    pub fn total(&self) -> usize {
        self.iter().map(|(_, len)| len).sum()
    }

    pub fn share(&self, device: usize) -> usize {
        self.iter().filter(|&(owner, _)| owner == device).map(|(_, len)| len).sum()
    }

    /// Where a device's share starts, if it is in one piece.
    pub fn start_of(&self, device: usize) -> Option<usize> {
        let is_one_piece = self.iter().filter(|&(owner, _)| owner == device).count() <= 1;
        is_one_piece.then(|| self.iter().take_while(|&(owner, _)| owner != device).map(|(_, len)| len).sum())
    }

    /// Stretched or shrunk to another total, if no boundary falls inside an element.
    pub fn scaled(&self, total: usize) -> Option<Self> {
        let old = self.total();
        self.iter()
            .map(|(device, len)| (len * total).is_multiple_of(old).then(|| (device, len * total / old)))
            .collect()
    }

    /// Repeated up to a multiple of its total.
    pub fn tiled(&self, total: usize) -> Option<Self> {
        total
            .is_multiple_of(self.total())
            .then(|| self.iter().cycle().take(total / self.total() * self.0.len()).collect())
    }

    /// The first `total` positions.
    pub fn head(&self, total: usize) -> Self {
        let cut = |left: &mut usize, (device, len): (usize, usize)| {
            let taken = len.min(*left);
            *left -= taken;
            Some((device, taken))
        };
        self.iter().scan(total, cut).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Each device holds all of it.
    Mirrored,
    /// It is the sum of what these devices hold, one bit each. With a single bit, that device alone holds it.
    Partial(u32),
    Sliced(Arc<Slices>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Slices {
    pub axis: usize,
    pub runs: Runs,
    /// The owners of the bytes, for a result whose parts are sliced in different ways. `axis` then only fixes shapes.
    pub irregular: Option<Runs>,
}

impl Layout {
    pub fn along(axis: usize, runs: Runs) -> Self {
        match runs.0[..] {
            [] => Self::Mirrored,
            [(device, _)] => Self::Partial(1 << device),
            _ => Self::Sliced(Arc::new(Slices { axis, runs, irregular: None })),
        }
    }

    /// The device that alone holds the tensor.
    pub fn only_device(&self) -> Option<usize> {
        if let Self::Partial(devices) = self {
            devices.is_power_of_two().then(|| devices.trailing_zeros() as usize)
        } else {
            None
        }
    }

    /// Whether a device has a part of the tensor.
    pub fn includes(&self, device: usize) -> bool {
        match self {
            Self::Mirrored => true,
            Self::Partial(devices) => devices & (1 << device) != 0,
            Self::Sliced(slices) => slices.runs.share(device) > 0,
        }
    }

    /// The shape of a device's part.
    pub fn shape_on(&self, device: usize, mut ne: [usize; 4]) -> [usize; 4] {
        if let Self::Sliced(slices) = self {
            ne[slices.axis] = slices.runs.share(device);
        }
        ne
    }
}

/// An array in memory, in any unit. For a quantized tensor, an element is a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    pub element: usize,
    pub ne: [usize; 4],
    pub nb: [usize; 4],
    pub offset: usize,
}

/// The owner of each position in a contiguous tensor's memory: runs that repeat.
pub struct Ownership {
    /// Each run's end in the period, its device, and its start in that device's share of the period.
    runs: Vec<(usize, usize, usize)>,
    period: usize,
    /// Each device's share of the period.
    shares: Vec<usize>,
}

/// For each device that has a part of a view, its first offset and its stride along the axis.
type Starts = Vec<Option<(usize, usize)>>;

/// What is at a position.
#[derive(Clone, Copy)]
pub struct Place {
    pub device: usize,
    /// In the device's memory.
    pub offset: usize,
    /// How far the device's run goes on from here.
    pub room: usize,
}

impl Ownership {
    pub fn new(runs: &Runs, n_devices: usize) -> Self {
        let (mut period, mut shares) = (0, vec![0; n_devices]);
        let place = |(device, len): (usize, usize)| {
            period += len;
            shares[device] += len;
            (period, device, shares[device] - len)
        };
        Self { runs: runs.iter().map(place).collect(), period, shares }
    }

    pub fn at(&self, position: usize) -> Place {
        let (turns, within) = (position / self.period, position % self.period);
        let index = self.runs.partition_point(|&(end, ..)| end <= within);
        let (start, (end, device, local_start)) =
            (index.checked_sub(1).map_or(0, |before| self.runs[before].0), self.runs[index]);
        Place { device, offset: turns * self.shares[device] + local_start + within - start, room: end - within }
    }

    /// A range, cut at each change of device: where each piece starts, and its place with its length as the room.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Place)> {
        let piece = move |start: usize| {
            let place = (start < range.end).then(|| self.at(start))?;
            Some((start, Place { room: place.room.min(range.end - start), ..place }))
        };
        std::iter::successors(piece(range.start), move |(start, place)| piece(start + place.room))
    }

    /// The runs along `axis` of a view from `offset` on.
    /// Each step along the axis covers `extent`, which must stay on one device.
    fn walk(&self, view: Strided, axis: usize, offset: usize, extent: usize) -> Option<(Runs, Starts)> {
        let (len, stride) = (view.ne[axis], view.nb[axis]);
        // For each device: its first offset, its stride once known, and its steps so far.
        let mut seen: Vec<Option<(usize, Option<usize>, usize)>> = vec![None; self.shares.len()];
        let (mut runs, mut index) = (Vec::new(), 0);
        while index < len {
            let place = self.at(offset + index * stride);
            let count =
                place.room.checked_sub(extent)?.checked_div(stride).map_or(len, |more| more + 1).min(len - index);
            let (first, known, steps) = seen[place.device].get_or_insert((place.offset, None, 0));
            let implied = [(count > 1).then_some(stride), (place.offset - *first).checked_div(*steps)];
            for local_stride in implied.into_iter().flatten() {
                if *known.get_or_insert(local_stride) != local_stride || *first + *steps * local_stride != place.offset
                {
                    return None;
                }
            }
            *steps += count;
            runs.push((place.device, count));
            index += count;
        }
        let starts = seen.into_iter().map(|seen| seen.map(|(first, known, _)| (first, known.unwrap_or(stride))));
        Some((runs.into_iter().collect(), starts.collect()))
    }

    /// The layout of a view, and each device's part of it. `None` unless its owners depend on one dimension alone,
    /// and each part is evenly spaced in its device's memory.
    pub fn view(&self, view: Strided) -> Option<(Layout, Vec<Option<Strided>>)> {
        // A dimension that steps over whole periods meets the same owners each time.
        let is_periodic = |dim: usize| view.nb[dim].is_multiple_of(self.period);
        let mut free: Vec<usize> = (0..4).filter(|&dim| view.ne[dim] > 1 && !is_periodic(dim)).collect();
        free.sort_by_key(|&dim| view.nb[dim]);

        // The innermost dimensions stay in the first run. The one that leaves it is the axis.
        let (room, mut extent) = (self.at(view.offset).room, view.element);
        let n_inner = free.iter().take_while(|&&dim| {
            let wider = extent + (view.ne[dim] - 1) * view.nb[dim];
            (wider <= room).then(|| extent = wider).is_some()
        });
        let n_inner = n_inner.count();
        let (axis, outer) = free[n_inner..].split_first().map_or((None, &[][..]), |(&axis, outer)| (Some(axis), outer));
        let walk = |offset| match axis {
            Some(axis) => self.walk(view, axis, offset, extent),
            None => self.walk(Strided { ne: [1; 4], ..view }, 0, offset, extent),
        };

        let (runs, starts) = walk(view.offset)?;
        let part = |(device, start): (usize, &Option<(usize, usize)>)| {
            let (offset, stride) = (*start)?;
            let scale = |dim: usize| {
                if is_periodic(dim) { view.nb[dim] / self.period * self.shares[device] } else { view.nb[dim] }
            };
            let mut part = Strided { offset, nb: std::array::from_fn(scale), ..view };
            axis.inspect(|&axis| (part.ne[axis], part.nb[axis]) = (runs.share(device), stride));
            Some(part)
        };
        let mut parts: Vec<_> = starts.iter().enumerate().map(part).collect();

        // The dimensions beyond it must find the same runs at every step, evenly spaced on each device.
        let n_steps: usize = outer.iter().map(|&dim| view.ne[dim]).product();
        for step in 1..n_steps {
            let digit = |rest: &mut usize, &dim: &usize| {
                Some((dim, std::mem::replace(rest, *rest / view.ne[dim]) % view.ne[dim]))
            };
            let indices: Vec<(usize, usize)> = outer.iter().scan(step, digit).collect();
            let distance = |nb: [usize; 4]| indices.iter().map(|&(dim, index)| index * nb[dim]).sum::<usize>();
            let (_, other_starts) = walk(view.offset + distance(view.nb)).filter(|(other, _)| *other == runs)?;
            for (part, (offset, stride)) in parts.iter_mut().flatten().zip(other_starts.into_iter().flatten()) {
                if let [(dim, 1)] = indices.iter().copied().filter(|&(_, index)| index > 0).collect::<Vec<_>>()[..] {
                    part.nb[dim] = offset.checked_sub(part.offset)?;
                }
                if offset != part.offset + distance(part.nb) || axis.is_some_and(|axis| stride != part.nb[axis]) {
                    return None;
                }
            }
        }
        Some((Layout::along(axis.unwrap_or(0), runs), parts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(runs: &[(usize, usize)]) -> Runs {
        runs.iter().copied().collect()
    }

    fn array(ne: [usize; 4], nb: [usize; 4], offset: usize) -> Strided {
        Strided { element: 1, ne, nb, offset }
    }

    /// Rows of queries, keys and values, with heads of 4, each part divided between two devices.
    fn fused() -> Ownership {
        Ownership::new(&runs(&[(0, 8), (1, 8), (0, 4), (1, 4), (0, 4), (1, 4)]), 2)
    }

    #[test]
    fn a_part_of_fused_rows_is_sliced_by_heads() {
        let (layout, parts) = fused().view(array([4, 2, 5, 1], [1, 4, 32, 160], 16)).unwrap();
        assert_eq!(layout, Layout::along(1, runs(&[(0, 1), (1, 1)])));
        assert_eq!(parts, [Some(array([4, 1, 5, 1], [1, 4, 16, 80], 8)); 2]);
    }

    #[test]
    fn a_view_inside_one_run_lies_on_one_device() {
        let (layout, parts) = fused().view(array([4, 3, 1, 1], [1, 32, 96, 96], 32 + 12)).unwrap();
        assert_eq!(
            (layout.only_device(), parts),
            (Some(1), vec![None, Some(array([4, 3, 1, 1], [1, 16, 48, 48], 16 + 4))])
        );
    }

    #[test]
    fn an_outer_dimension_may_step_between_segments() {
        let (layout, parts) = fused().view(array([4, 2, 2, 1], [1, 4, 8, 32], 16)).unwrap();
        assert_eq!(layout, Layout::along(1, runs(&[(0, 1), (1, 1)])));
        assert_eq!(parts[1], Some(array([4, 1, 2, 1], [1, 4, 4, 16], 8)));
    }

    #[test]
    fn a_view_whose_owners_depend_on_two_dimensions_has_no_layout() {
        assert!(fused().view(array([8, 4, 1, 1], [1, 8, 32, 32], 0)).is_none());
        assert!(fused().view(array([3, 10, 1, 1], [1, 3, 32, 32], 0)).is_none());
    }
}
