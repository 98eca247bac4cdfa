//! Opens a run, and loads its epochs of keys into the kernel.

use std::collections::VecDeque;

use anyhow::Result;
use tracing::{info, warn};
use winseal_common::maps::{EPOCH_BITS, EPOCHS_LOADED};

use crate::kernel::secret::{Locked, random, with_secrets};
use crate::kernel::shared::Shared;
use crate::proto::Digest;
use crate::proto::epoch::generate_keys;
use crate::proto::opening::{Announcement, Opening, TAGS_PER_RECORD};
use crate::proto::ratchet::{AnnouncementRatchet, RunKey};
use crate::store::age_keys::{Recipient, wrap};
use crate::store::machine::Machine;
use crate::store::state::{AgentFolder, Inheritance, LinkState};

/// Why a run would start a new chain in a folder that has one.
pub struct ChainBreak(Option<&'static str>);

pub fn check_inheritance(folder: &AgentFolder) -> Result<ChainBreak> {
    with_secrets(|| {
        Ok(ChainBreak(match folder.inheritance(&Machine::this())? {
            Inheritance::Link(_) | Inheritance::Nothing => None,
            Inheritance::Damaged => Some("its link key is missing or damaged"),
            Inheritance::FromAnotherMachine => {
                // A clone must not write into the original's folder on the server.
                folder.replace_node_key(random())?;
                Some("it comes from another machine")
            }
        }))
    })
}

impl ChainBreak {
    pub fn announce(&self, opening: &Opening) {
        if let Some(reason) = self.0 {
            warn!("the folder's chain cannot go on, because {reason}");
        }
        if opening.run == 1 {
            info!(
                "new chain {}; keep this id off the host, for `winseal verify --chain`",
                hex::encode(opening.chain_id())
            );
        }
    }
}

pub struct Keyring {
    ratchet: Locked<AnnouncementRatchet>,
    opening: Digest,
    auditors: Vec<Recipient>,
    /// The epochs in the kernel, oldest first.
    loaded: VecDeque<Announcement>,
}

impl Keyring {
    /// Makes the run's opening and has `store` put it durably on disk. Only then does it destroy the
    /// previous link key, so that a crash at any point leaves a chain that can go on.
    pub fn open_run<T>(
        folder: &AgentFolder,
        host: &str,
        auditors: &[Recipient],
        store: impl FnOnce(&Opening) -> Result<T>,
    ) -> Result<(Self, T)> {
        let mut ratchet = Locked::<AnnouncementRatchet>::new()?;
        let machine = Machine::this();
        let (opening, stored) = with_secrets(|| {
            let secret = random();
            let mut opening = Opening {
                run: 1,
                chain: Digest::default(),
                predecessor: Digest::default(),
                host: host.to_owned(),
                lanes: 1,
                epoch_bits: EPOCH_BITS,
                tags: TAGS_PER_RECORD,
                wrapped_secret: wrap(&secret, auditors),
                link: Digest::default(),
            };
            if let Inheritance::Link(previous) = folder.inheritance(&machine)? {
                (opening.run, opening.chain, opening.predecessor) =
                    (previous.run + 1, previous.chain, previous.opening);
                opening.link = opening.link_under(&previous.link_key);
            }
            let stored = store(&opening)?;

            let digest = opening.digest();
            let run_key = RunKey::new(&secret, &digest);
            ratchet.start(&run_key, 0);
            let state = LinkState {
                chain: opening.chain_id(),
                run: opening.run,
                opening: digest,
                link_key: run_key.link_key(),
            };
            folder.replace_link(&state, &machine)?;
            anyhow::Ok((digest, stored))
        })?;
        Ok((Self { ratchet, opening, auditors: auditors.to_vec(), loaded: VecDeque::new() }, stored))
    }

    /// The number below which every record must have come out before the next epoch can be loaded.
    pub fn next_epoch_needs(&self) -> u64 {
        (self.next_epoch() + 1).saturating_sub(EPOCHS_LOADED) << EPOCH_BITS
    }

    /// Loads the next epoch's keys and lets the probes use them. Of its seed, only the wrapped copy
    /// in the announcement remains, which must be in the log before any of the epoch's records.
    pub fn load_next_epoch(&mut self, shared: &Shared) -> &Announcement {
        let announcement = with_secrets(|| {
            let (seed, (epoch, key)) = (random(), self.ratchet.advance());
            generate_keys(&seed, 1 << EPOCH_BITS, |index, key| {
                shared.load_key((epoch << EPOCH_BITS) + index as u64, key)
            });
            let unproven =
                Announcement { lane: 0, epoch, wrapped_seed: wrap(&seed, &self.auditors), proof: Digest::default() };
            Announcement { proof: unproven.proof_under(&key, &self.opening), ..unproven }
        });
        shared.publish_limit((announcement.epoch + 1) << EPOCH_BITS);
        if self.loaded.len() as u64 == EPOCHS_LOADED {
            self.loaded.pop_front();
        }
        self.loaded.push_back_mut(announcement)
    }

    pub fn loaded(&self) -> impl Iterator<Item = &Announcement> {
        self.loaded.iter()
    }

    fn next_epoch(&self) -> u64 {
        self.loaded.back().map_or(0, |last| last.epoch + 1)
    }
}
