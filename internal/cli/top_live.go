package cli

import (
	"errors"
	"math"
	"time"

	tea "charm.land/bubbletea/v2"

	"github.com/berth/berth/internal/queue/monitor"
)

// liveTop is the bubbletea model of berth top. Its messages are snapshots and errors.
type liveTop struct {
	look     func() (monitor.Snapshot, error)
	screen   *monitor.Screen
	interval time.Duration
	err      error
}

// watch keeps the screen up to date until the user quits.
func watch(look func() (monitor.Snapshot, error), screen *monitor.Screen, interval time.Duration) error {
	live := &liveTop{look: look, screen: screen, interval: interval}
	if _, err := tea.NewProgram(live, tea.WithFPS(15)).Run(); err != nil && !errors.Is(err, tea.ErrInterrupted) {
		return err
	}
	return live.err
}

// Init asks for the next snapshot, which is taken off the event loop, so that keys
// work while a driver hangs.
func (l *liveTop) Init() tea.Cmd {
	return tea.Tick(l.interval, func(time.Time) tea.Msg {
		s, err := l.look()
		if err != nil {
			return err
		}
		return s
	})
}

func (l *liveTop) Update(msg tea.Msg) (tea.Model, tea.Cmd) {
	switch msg := msg.(type) {
	case monitor.Snapshot:
		l.screen.Add(msg)
		return l, l.Init()
	case error:
		l.err = msg
		return l, tea.Quit
	case tea.WindowSizeMsg:
		l.screen.Width = max(msg.Width, 1)
		l.screen.Height = msg.Height
	case tea.KeyPressMsg:
		return l, l.press(msg.String())
	}
	return l, nil
}

func (l *liveTop) press(key string) tea.Cmd {
	switch key {
	case "q", "Q", "esc", "ctrl+c":
		return tea.Quit
	case "ctrl+z":
		return tea.Suspend
	case "up", "k":
		l.screen.Scroll--
	case "down", "j":
		l.screen.Scroll++
	case "pgup":
		l.screen.Scroll -= l.screen.Height / 2
	case "pgdown", "space":
		l.screen.Scroll += l.screen.Height / 2
	case "home", "g":
		l.screen.Scroll = 0
	case "end", "G":
		l.screen.Scroll = math.MaxInt32
	}
	return nil
}

func (l *liveTop) View() tea.View {
	view := tea.NewView(l.screen.View())
	view.AltScreen = true
	return view
}
