//! A machine's memory, mapped, and the way from its addresses to ours.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

/// As the front end describes a region.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub physical: u64,
    pub size: u64,
    /// Where the front end has mapped it.
    pub user: u64,
    /// In its file.
    pub offset: u64,
}

struct Region {
    bounds: Bounds,
    mapping: MmapRegion,
    /// The mapping starts at a whole block of the file, so many bytes earlier.
    lead: u64,
}

impl Region {
    fn slice(&self, start: u64, address: u64, size: usize) -> Option<VolatileSlice<'_>> {
        let offset = address.checked_sub(start)?.checked_add(self.lead)?;
        self.mapping.get_slice(offset.try_into().ok()?, size).ok()
    }
}

#[derive(Default)]
pub struct Memory {
    regions: Vec<Region>,
    /// The region of the last buffer, where the next one nearly always is.
    last: Cell<usize>,
}

impl Memory {
    /// `None` unless the file has all of it. Touching memory beyond a file's end would be fatal.
    pub fn add(&mut self, bounds: Bounds, file: File) -> Option<()> {
        let data = file
            .metadata()
            .ok()
            .filter(|data| bounds.offset.checked_add(bounds.size).is_some_and(|end| end <= data.len()))?;
        let lead = bounds.offset.checked_rem(data.blksize())?;
        let size = (lead + bounds.size).try_into().ok()?;
        let mapping = MmapRegion::from_file(FileOffset::new(file, bounds.offset - lead), size).ok()?;
        self.regions.push(Region { bounds, mapping, lead });
        Some(())
    }

    /// By the front end's own address, as rings are given.
    pub fn of_front_end(&self, address: u64, size: usize) -> Option<VolatileSlice<'_>> {
        self.regions.iter().find_map(|region| region.slice(region.bounds.user, address, size))
    }

    /// Two bytes by the front end's address, read from the file, which is safe though it has shrunk.
    pub fn peek(&self, address: u64) -> Option<[u8; 2]> {
        let (Region { bounds, mapping, .. }, mut bytes) =
            (self.regions.iter().find(|it| it.slice(it.bounds.user, address, 2).is_some())?, [0; 2]);
        mapping
            .file_offset()?
            .file()
            .read_exact_at(&mut bytes, bounds.offset + (address - bounds.user))
            .ok()
            .map(|()| bytes)
    }

    /// By the machine's physical address: as much of the range as lies in one region.
    pub fn physical(&self, address: u64, size: usize) -> Option<VolatileSlice<'_>> {
        let has_it = |region: &Region| {
            address.checked_sub(region.bounds.physical).is_some_and(|offset| offset < region.bounds.size)
        };
        if !self.regions.get(self.last.get()).is_some_and(has_it) {
            self.last.set(self.regions.iter().position(has_it)?);
        }
        let region = self.regions.get(self.last.get())?;
        let left = region.bounds.size - (address - region.bounds.physical);
        region.slice(region.bounds.physical, address, size.min(left.try_into().ok()?))
    }
}
